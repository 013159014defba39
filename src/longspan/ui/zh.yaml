# Whatever is missing here is shown in English.

page: # keyed by the English text
  Fine-tune language models on very long text: 用超长文本微调语言模型
  Language: 语言
  Train: 训练
  Runs: 任务
  Try: 试用
  No connection to the server, so this page is not up to date. Jobs keep running.: 与服务器的连接已断开，页面内容不是最新的。任务仍在继续。
  The server did not answer your last click. Check whether it took effect.: 服务器没有响应上一次点击。请确认它是否已生效。
  The server cannot update this page. The error is in the server's terminal.: 服务器无法更新本页面。原因见它的终端输出。
  Uploading…: 正在上传…
  The upload has failed. Try it again.: 上传失败。请重试。
  Nothing was uploaded. Choose a file, or a folder that has files.: 没有上传任何内容。请选择文件，或包含文件的文件夹。
  The server's password or token has changed. Reload, or open the address that it printed.: 服务器的密码或令牌已更改。请刷新页面，或打开它打印出的地址。
  Waiting for the server…: 正在等待服务器…
  The chat keeps {name} loaded.: 对话使用的 {name} 仍占用着设备。
  Free the device: 释放设备
  That cannot be done.: 无法执行。
  The form has changed since this error.: 表单在这个错误出现之后已被修改。
  To use {name}, choose it under Objective in the Train tab.: 要使用 {name}，请在“训练”页的“训练目标”中选择它。
  --{name} is not on this tab.: 本页没有 --{name} 这个选项。
  Cancel: 取消
  Cancelling…: 正在取消…
  Cancelled.: 已取消。
  Working…: 处理中…
  Failed.: 失败。
  Uploaded {name}.: 已上传 {name}。
  Cannot start the command. Check the text in the form.: 无法启动命令。请检查表单中的文本。
  The command ended without giving a reason.: 命令已结束，但没有给出原因。
  "The process was killed: by the system for lack of memory, by a user, or by a restart of the machine.": 进程被终止：可能是系统内存不足、被用户终止，或机器重启。

  Model: 模型
  Model (--model): 模型（--model）
  Training data (--dataset): 训练数据（--dataset）
  e.g. Qwen/Qwen2.5-7B-Instruct: 例如 Qwen/Qwen2.5-7B-Instruct
  "e.g. train.jsonl (several: one to a line)": 例如 train.jsonl（多个时每行一个）
  Upload data files: 上传数据文件
  Upload a folder of documents and questions: 上传包含文档和问题表的文件夹
  "{name} is already among the data, and counts once.": "{name} 已在训练数据中，只计一次。"
  The documents that rows name are taken from {path} (--media_dir).: 样本所引用的文档取自 {path}（--media_dir）。
  These settings run Python code on the server. Go on only if you trust it:: 这些设置会在服务器上运行 Python 代码。请确认可信后再继续：
  Uploaded {name}, in place of the one with its name or content.: 已上传 {name}，并替换了同名或内容相同的文件。
  Tuning type (--tuner_type): 微调方式（--tuner_type）
  Objective (--rlhf_type, --task_type): 训练目标（--rlhf_type、--task_type）
  What the model learns from, or what it becomes.: 模型从什么中学习，或训练成哪种模型。
  "sft: the data's replies": sft：数据中的回答
  "dpo: preference pairs": dpo：偏好对
  "kto: good and bad replies": kto：好的和差的回答
  "orpo: preference pairs": orpo：偏好对
  "simpo: preference pairs": simpo：偏好对
  "cpo: preference pairs": cpo：偏好对
  "rm: a reward model": rm：奖励模型
  "grpo: rewards for its replies": grpo：对自己回答的奖励
  "gkd: distillation": gkd：蒸馏
  "seq_cls: a classifier": seq_cls：分类器
  Rewards (--reward_funcs): 奖励（--reward_funcs）
  Teacher (--teacher_model): 教师模型（--teacher_model）
  Longest row (--max_length): 最大长度（--max_length）
  e.g. 32k: 例如 32k
  Share held out (--split_dataset_ratio): 留出比例（--split_dataset_ratio）
  Rows that are not trained on, so that the model can be evaluated on them.: 不参与训练的样本，用于之后评测模型。
  e.g. 0.1: 例如 0.1
  Output folder (--output_dir): 输出目录（--output_dir）
  Go on from an adapter (--adapters): 在已有适配器上训练（--adapters）
  A checkpoint to train further. The Model field may then stay empty.: 要进一步训练的检查点。此时“模型”可以留空。
  Advanced settings: 高级设置
  Tuning: 微调
  Data: 数据
  Images: 图像
  Preference tuning: 偏好对齐
  Sampling, GRPO and distillation: 采样、GRPO 与蒸馏
  Classifier: 分类器
  Steps: 训练步数
  Optimizer: 优化器
  Memory and speed: 显存与速度
  Parallel strategy: 并行策略
  Output: 输出
  One to a line: 每行一个
  Enable sequence parallelism (Ulysses): 启用序列并行（Ulysses）
  Several devices share each row, so that longer rows fit.: 多个设备分担同一条样本，从而容纳更长的样本。
  Number of devices (--sequence_parallel_size): 设备数量（--sequence_parallel_size）
  Check: 检查
  Start training: 开始训练
  The same on the command line: 等效命令
  Save as YAML: 保存为 YAML
  Load YAML: 加载 YAML
  Loaded {name}.: 已加载 {name}。
  The form now has the settings of the run of {time}.: 表单已填入 {time} 那个任务的设置。
  The form now goes on from {path}. Choose the data, and press Start training.: 表单已设为从 {path} 接着训练。请选择数据，然后点击“开始训练”。
  This flag is empty in the file, so the form uses its default.: 文件中这个选项的值为空，因此表单使用它的默认值。
  A value begins with -, like a flag. If it is a file, put ./ before it.: 有一个值以 - 开头，会被当作选项。如果它是文件，请在前面加上 ./。
  Sequence parallelism needs 2 devices or more. Raise the number, or switch it off.: 序列并行至少需要 2 个设备。请增加设备数量，或将其关闭。
  No model was named. Add --model with a hub id or a folder.: 还没有指定模型。请在 --model 中填写 Hub ID 或目录。
  No data was named. Add --dataset with files, folders or hub ids.: 还没有指定数据。请在 --dataset 中填写文件、目录或 Hub ID。
  Checking the model, the data and the output folder…: 正在检查模型、数据和输出目录…
  No run was started.: 没有启动任务。
  Cancelled. No run was started.: 已取消，没有启动任务。
  These settings were started at {time}. See the Runs tab.: 这组设置已于 {time} 开始训练。请查看“任务”页。
  A run with the same settings is still going. See the Runs tab.: 已有设置完全相同的任务在运行。请查看“任务”页。

  Name a model and data. Check then shows what would be learnt, and whether it fits.: 填好模型和数据后点击“检查”，可以看到模型将学习的内容，以及显存是否够用。
  Check does not read checkpoints. A run that resumes is checked when you start it.: “检查”不读取检查点。继续训练的任务会在开始时检查。
  The form has changed since this check. Check again.: 表单在这次检查之后已被修改。请重新检查。
  The check found a problem.: 检查发现了问题。
  Reading the data…: 正在读取数据…
  Working out the memory…: 正在估算显存…
  Rows by length in tokens: 样本长度分布（token 数）
  "Rows over --max_length ({limit:,}), in red: {rows:,}.": 超过 --max_length（{limit:,}）的样本有 {rows:,} 条，以红色标出。
  To choose what happens to them, set --truncation_strategy under Advanced settings > Data.: 处理方式由“高级设置 > 数据”中的 --truncation_strategy 决定。
  No row is over --max_length ({limit}).: 没有样本超过 --max_length（{limit}）。
  "A sample row: the model learns the marked part": 样本示例：模型学习高亮的部分
  "A sample row: the marked replies are scored": 样本示例：高亮的回答会被打分
  "A sample row: the model samples its own replies in place of the marked part": 样本示例：模型会自己采样回答，代替高亮的部分
  "A sample row: the model learns its label": 样本示例：模型学习它的标签
  "Images in this row: {count:,}. The model sees these first:": 这条样本有 {count:,} 张图像。模型最先看到的是：
  "Its label: {label}": 它的标签：{label}
  How {name} begins, as the model sees it: 模型看到的 {name} 的开头
  "It fits. So would rows of {longest:,} tokens.": 显存够用。{longest:,} 个 token 的样本也放得下。
  "It fits. So would rows of {longest:,} tokens, the model's limit.": 显存够用。达到模型上限（{longest:,} 个 token）的样本也放得下。
  "It fits, but the rows are longer than the model's limit of {longest:,} tokens.": 显存够用，但样本超过了模型的上限（{longest:,} 个 token）。
  It does not fit.: 放不下。
  "Whether it fits is not known, since this was not checked:": 无法确定是否放得下，因为没有检查：
  the device's memory: 设备显存
  CPU memory (RAM): 主机内存
  the disk: 磁盘
  Memory on each device: 每个设备的显存（CPU 上为内存）
  This run: 本次训练
  Minimum for this run: 本次训练最少需要
  This run uses spare memory to go faster. To limit that, set --device_memory.: 本次训练用富余的显存换取速度，可用 --device_memory 加以限制。
  Stock model: 原生模型
  "The line marks the memory of the device ({kind}): {size} GiB.": 竖线是设备（{kind}）的容量：{size} GiB。
  "These are upper bounds: the run may need far less.": 这些是上界，实际可能少得多。
  "Rows in a step share prefixes, so only about {share} of their tokens are computed.": 同一步中的样本开头相同，因此只需计算约 {share} 的 token。
  "With rows grouped by document, about {share} of the tokens would be computed.": 若按文档分组，则只需计算约 {share} 的 token。
  (the longest row, and each device's share): （最长的样本，以及每个设备分到的长度）
  (the most tokens that a layer sees at once): （每层一次最多处理的 token 数）
  The whole plan: 完整的估算结果
  The whole report: 完整的数据报告

  Stop and save: 停止并保存
  Stop now, without saving: 立即停止，不保存
  Resume: 继续训练
  Resume with the changed data: 用改动后的数据继续
  Start over…: 从头开始…
  Try it: 试用它
  Evaluate it: 评测它
  Train it further: 在它之上再训练
  Copy settings to the form: 把设置复制到表单
  Train again from the beginning, as a new run? What this run has written stays.: 要作为新任务从头训练吗？本任务已写入的文件会保留。
  Yes, start over: 是，从头开始
  "No": 否
  No runs yet. Start one in the Train tab.: 还没有任务。请在“训练”页开始一个。
  Choose a run.: 请选择一个任务。
  No run is chosen. Choose one in the list.: 还没有选择任务。请在列表中选择一个。
  The start at {time} was refused.: "{time} 的那次启动被拒绝。"
  running: 运行中
  stopping: 正在停止
  stopped: 已停止
  finished: 已完成
  failed: 失败
  loss: 损失
  reward: 奖励
  validation: 验证集
  default: 默认
  from {run}, {name}: 接续 {run} 的 {name}
  "Running. You can close this page: the run goes on.": 运行中。关闭本页面不会影响训练。
  With --save_only_model, it cannot be resumed once it is stopped.: 由于设置了 --save_only_model，停止后无法继续训练。
  "Starting: loading the model and the data…": 正在启动：加载模型和数据…
  Stopping after this step, with a checkpoint…: 将在这一步结束后保存检查点并停止…
  Stopping…: 正在停止…
  Stopped.: 已停止。
  Finished.: 已完成。
  Finished early, since validation no longer improved.: 验证指标不再提升，已提前完成。
  Reading the checkpoints, to find one to resume from…: 正在读取检查点，确定可以从哪里继续…
  Resume goes on from {name}.: 点击“继续训练”将从 {name} 继续。
  "Newer ones are damaged:": 更新的检查点已损坏：
  These checkpoints are damaged:: 这些检查点已损坏：
  The data has changed since the checkpoint was saved. Undo that change and resume, resume with the changed data, or start over. With changed data, some rows may be trained twice or not at all.: 保存检查点之后，数据已被改动。可以撤销改动后继续训练、用改动后的数据继续，或从头开始。使用改动后的数据时，有些样本可能被训练两次或被跳过。
  To change a setting, press “Copy settings to the form”, and start a new run.: 要修改设置，请点击“把设置复制到表单”，然后开始新任务。
  The output folder now holds another run. This run's files are not there.: 输出目录现在属于另一个任务，其中没有本任务的文件。
  "It cannot be resumed: with --save_only_model, its checkpoints have no optimizer state.": 无法继续训练：由于设置了 --save_only_model，检查点中没有优化器状态。
  "It cannot be resumed: all its checkpoints are damaged.": 无法继续训练：所有检查点都已损坏。
  "It cannot be resumed: it has no checkpoint.": 无法继续训练：没有检查点。
  Its checkpoints could not be checked. Resume tries {name}.: 未能校验检查点。点击“继续训练”将尝试 {name}。
  This run's checkpoints have just changed. See its new status below.: 这个任务的检查点刚刚发生了变化。最新状态请见下方。
  The output folder has been moved or deleted.: 输出目录已被移动或删除。
  The output folder has been moved or deleted. To resume the run here, move it back.: 输出目录已被移动或删除。要在这里继续训练，请把它移回原处。
  This run has no checkpoint.: 这个任务没有检查点。
  This run has no checkpoint to resume from. Start it again from the Train tab.: 这个任务没有可以继续的检查点。请在“训练”页重新开始。
  This run is still going.: 这个任务仍在运行。
  Steps done: 已完成步数
  "Time left: about {time}": 剩余时间：约 {time}
  "Best checkpoint: {name}": 最佳检查点：{name}
  "Output folder: {path}": 输出目录：{path}
  Loss: 损失
  Reward: 奖励
  Accuracy: 准确率
  Reward margin: 奖励差值
  KL divergence from the reference: 与参考模型的 KL 散度
  Tokens in a sampled reply: 每条采样回答的 token 数
  (validation in orange): （橙色为验证集）
  (validation dashed): （虚线为验证集）
  Lay other runs over the curves: 叠加其他任务的曲线
  Replies sampled in step {step:,}: 第 {step:,} 步采样的回答
  Reward accuracy: 奖励准确率
  Peak memory (GiB): 峰值显存（GiB）
  Step time (s): 每步耗时（秒）
  Tokens/s: 每秒 token 数
  Settings: 设置

  Checkpoint (--adapters): 检查点（--adapters）
  One of your runs' checkpoints, or the path of any other.: 选择任务保存的检查点，或输入其他检查点的路径。
  No checkpoint was chosen. Train a model first, or type the path of a checkpoint-N folder.: 还没有选择检查点。请先训练一个模型，或输入 checkpoint-N 目录的路径。
  There is no such folder. It may have been moved or deleted.: 没有这个目录。它可能已被移动或删除。
  Loading options: 加载选项
  "Whether a PDF is read as text or as page images. Default: as in training.": PDF 按文本读取，还是按页面图像读取。默认与训练时相同。
  The base model, if it has moved since training.: 基座模型。训练之后位置有变时才需要填写。
  "Most tokens in a prompt and its reply. Default: the model's limit.": 提示词加回答最多的 token 数。默认为模型的上限。
  "Checkpoint: {path}": 检查点：{path}
  The previous job on this tab is still running. Wait for it, or cancel it.: 本页的上一个任务还在进行。请等它结束，或将其取消。
  Saved in {path}: 已保存到 {path}

  Ask: 提问
  Document (--file): 文档（--file）
  "Optional: PDF, Word, HTML, text or images. It is read once, for all questions.": 可选：PDF、Word、HTML、文本或图像。只读一次，之后的问题都会复用。
  A path on the server, or upload a file: 服务器上的路径，或上传文件
  Upload a document: 上传文档
  Longest reply (--max_new_tokens): 回答长度上限（--max_new_tokens）
  Randomness, 0 for none (--temperature): 随机程度，0 表示不随机（--temperature）
  Question: 问题
  The question is empty. Write one.: 问题是空的。请输入问题。
  New chat: 新对话
  There is no such document. Check its path.: 没有这个文档。请检查路径。
  The document has changed on disk, so a new conversation begins here.: 磁盘上的文档已被改动，因此从这里开始新对话。
  The model or the document is another one, so a new conversation begins here.: 模型或文档已更换，因此从这里开始新对话。
  The first question loads the model. It then stays on the device, with what it has read.: 第一次提问会加载模型。之后模型和它读过的内容都会留在设备上。
  "Document: {path}": 文档：{path}
  Waiting for the previous reply…: 正在等待上一个回答…
  Loading the model…: 正在加载模型…
  "Reading: {done:,} of {total:,} tokens…": 正在阅读：{done:,} / {total:,} 个 token…
  Writing…: 正在回答…
  No reply.: 没有回答。
  "Tokens read: {read:,}. Kept from before: {kept:,}. Written: {written:,}.": 读取 {read:,} 个 token，复用 {kept:,} 个，生成 {written:,} 个。
  The reply was cut at --max_new_tokens.: 回答因达到 --max_new_tokens 而被截断。
  The reply was cut at the length limit.: 回答因达到长度上限而被截断。

  Evaluate: 评测
  Asks this model and its base model the questions that the run held out.: 用任务留出的问题分别向这个模型和它的基座模型提问。
  Other rows (--val_dataset): 其他样本（--val_dataset）
  "Optional: rows to use in place of the held-out ones.": 可选：用这些样本代替留出的样本。
  Upload rows: 上传样本
  More options: 更多选项
  Compare with (--compare): 对比对象（--compare）
  "A model or a checkpoint. Default: the base model.": 模型或检查点。默认为基座模型。
  Judge (--judge_model): 裁判模型（--judge_model）
  "Optional: a model that grades each reply.": 可选：为每条回答评分的模型。
  "Default: twice the longest expected answer.": 默认为最长参考答案的两倍。
  This run held out no rows. Give other rows here, or set --split_dataset_ratio when you train.: 这个任务没有留出样本。请在这里给出其他样本，或在训练时设置 --split_dataset_ratio。
  By the main score, it is better than the other model ({name}).: 按主要指标，它优于对比模型（{name}）。
  By the main score, it is worse than the other model ({name}).: 按主要指标，它不如对比模型（{name}）。
  The two models differ by no more than the noise.: 两个模型的差异在噪声范围之内。
  There are too few rows or documents to tell the two models apart.: 样本或文档太少，无法判断两个模型的优劣。
  Download the report: 下载报告

  Needle test: 大海捞针测试
  Hides a fact in a long text and asks for it, at each length and depth.: 把一条信息藏在长文本中再向模型提问，逐一测试每种长度和深度。
  Lengths in tokens (--needle_lengths): 长度，按 token 计（--needle_lengths）
  e.g. 1k, 4k, 16k: 例如 1k, 4k, 16k
  "Empty: four lengths up to 8192, or up to the model's limit.": 留空：四种长度，最长为 8192 或模型的上限。
  Depths (--needle_depths): 深度（--needle_depths）
  0 is the start of the text, and 1 is its end.: 0 为文本开头，1 为结尾。
  Text to hide it in (--haystack): 背景文本（--haystack）
  "Optional: a text file similar to your real documents.": 可选：与实际使用场景相近的文本文件。
  Run the test: 开始测试

  Export: 导出
  Export to (--output_dir): 导出到（--output_dir）
  A new or empty folder on the server. transformers and vLLM load the merged model from it.: 服务器上的新目录或空目录。transformers 和 vLLM 可从中加载合并后的模型。
  Add a Modelfile for Ollama (--to_ollama): 附带 Ollama 的 Modelfile（--to_ollama）
  Add a GGUF file (--to_gguf): 附带 GGUF 文件（--to_gguf）
  For llama.cpp and Ollama. If in doubt, take q8_0.: 供 llama.cpp 和 Ollama 使用。不确定时请选 q8_0。
  llama.cpp (--llama_cpp_dir): llama.cpp 目录（--llama_cpp_dir）
  "For GGUF: a clone on the server. Its converter is run.": 用于 GGUF：服务器上的源码目录。将运行其中的转换脚本。
  To serve it, run this in a terminal:: 要部署它，请在终端中运行：
  No folder was named. Name a new or empty one.: 还没有指定目录。请填写一个新目录或空目录。

options: # each option's help, keyed by the option's name
  model: 因果语言模型的 Hub ID 或本地目录。必填。
  torch_dtype: 权重和激活的数据类型。auto：GPU 上为 bfloat16（旧卡为 float16），CPU 上为 float32。
  attn_impl: 注意力算子。auto：通过自检的最快算子。sdpa：PyTorch 自带算子中第一个通过自检的。
  rope_scaling: 把位置编码扩展到 max_model_len，或直接给出 RoPE 参数。none：不扩展，但允许更长的样本。
  max_model_len: rope_scaling 扩展到的长度。默认为 max_length。
  trust_remote_code: 允许运行模型或分词器自带的 Python 代码。
  use_hf: true 或 auto：Hugging Face。false：ModelScope。
  model_revision: 模型在 Hub 上的分支、标签或提交。检查点会记录具体的提交。

  tuner_type: 训练适配器、在 4 位权重上训练适配器，或训练全部权重。
  lora_rank: LoRA 矩阵的秩。
  lora_alpha: 适配器的缩放系数为 lora_alpha / lora_rank。
  lora_dropout: 适配器输入的 dropout 比例。
  target_modules: 添加适配器的模块。all-linear：除输出头以外的所有线性层。
  modules_to_save: 除适配器外还要完整训练的模块，如 lm_head。
  use_rslora: 改用 lora_alpha / sqrt(lora_rank) 缩放。
  use_dora: 为每个适配器额外训练幅度（DoRA）。
  quant_method: 量化方法：bitsandbytes。
  quant_bits: 量化各层的冻结权重。qlora 即 4 位。
  bnb_4bit_quant_type: 4 位数值格式。
  bnb_4bit_use_double_quant: 对 4 位权重的缩放系数再做量化。
  quant_experts: 使用 4 位量化时，除线性层外也量化堆叠的专家权重。
  use_galore: 全参数微调时，只为各层矩阵的低秩投影保留优化器状态。
  galore_rank: 上述投影的秩。
  galore_update_proj_gap: 每隔多少步重新选择投影。
  galore_scale: 投影后更新量的系数。
  target_parameters: 添加适配器的堆叠专家参数，如 experts.gate_up_proj。需要把 lora_dropout 设为 0。
  keep_inputs: 同时最多保留多少层的输入，其余的在反向传播时重算：更慢，但结果不变。auto：不卸载到磁盘时能容纳多少就保留多少。
  keep_layers: 保留激活值、不做重算的层数。auto：富余内存能容纳多少就保留多少。
  use_liger_kernel: 使用 Liger 的归一化、SwiGLU、RoPE 和损失算子。auto：在 GPU 上，已安装且通过自检时使用。
  router_aux_loss_coef: 混合专家（MoE）模型中路由负载均衡损失的系数。0 表示关闭。

  dataset: 文件、目录、通配符或 Hub ID，格式为 NAME[:SUBSET][#N]。#N 表示取 N 条，不足时重复。必填。
  interleave_prob: 每个数据集的权重，即其样本所占的比例。默认使用各数据集的全部样本。
  stopping_strategy: 按权重混合时，任一数据集用完即结束一个 epoch，或全部用完才结束。
  join_files: 把每个目录或通配符合并为一篇文档，每个文件的内容前写上其路径。
  val_dataset: 用于计算验证损失的数据，格式与训练数据相同。
  split_dataset_ratio: 改为从训练数据中划出作验证集的比例。
  split_by: 划分时哪些样本留在同一侧：同一文档的、同一条记录的，或同一前缀分组的。
  columns: '指定各列的用途：{"body": "context", "notes": "_"}。用途相同的列会被拼接；_ 表示丢弃。'
  system: 对话没有系统提示词时使用的系统提示词，或包含它的 .txt 文件。
  use_chat_template: 关闭后把对话写成纯文本，与 pt 命令相同。
  enable_thinking: 对话模板的思考开关。默认由模板决定。
  split_turns: 每个回答单独成为一条样本，使较早的回答也能连同思考过程一起训练。
  chat_template: 代替模型自带对话模板的 Jinja 文件，或 plain。
  max_length: 每条样本最多的 token 数。默认为模型的上限。
  truncation_strategy: 样本超过 max_length 时：报错、丢弃、截去提示词的相应部分，或切分纯文本。
  packing: 把多条样本拼接到 max_length，样本之间互不可见。
  loss_scale: 训练所有回答、最后一轮回答，或全部文本。ignore_empty_think 表示不训练空的思考块。
  share_prefix: 同一步中各样本相同的开头只计算一次，梯度仍然精确。
  group_by_prefix: 把开头有很长相同部分的样本放进同一步。auto：能省下三分之一的计算时才这样做。
  adapters: 检查点、任务目录或 PEFT 适配器：要使用的那个，或用新的优化器从它开始训练。
  rlhf_type: rlhf 的目标函数。留空则为监督微调。
  beta: 奖励的缩放系数；在 orpo 中是几率比项的权重，在 grpo 中是 KL 惩罚的权重，在 gkd 中是从正向 KL（0）到反向 KL（1）的混合比例。默认 0.1；simpo 为 2，grpo 为 0.04，gkd 为 0.5。
  loss_type: 用于 dpo 和 cpo：sigmoid（默认）、ipo 或 hinge。用于 grpo：grpo（默认）、dapo、dr_grpo、bnpo 或 cispo。
  label_smoothing: 假定标注有误的样本对所占的比例。
  rpo_alpha: 用于 dpo：在较优回答上附加的 NLL 损失的权重。
  cpo_alpha: 用于 cpo 和 simpo：在较优回答上附加的 NLL 损失的权重。设为 0 即为纯 SimPO。
  simpo_gamma: 用于 simpo：奖励应达到的间隔。
  desirable_weight: 用于 kto：label 为 true 的样本的权重。
  undesirable_weight: 用于 kto：label 为 false 的样本的权重。
  center_rewards_coefficient: 用于 rm：附加损失的权重，使奖励以 0 为中心，例如 0.01。
  task_type: causal_lm：训练模型写回答。seq_cls：训练模型预测每条样本的 `label`。
  num_labels: 类别数，或要预测的数值个数。默认由数据决定。
  problem_type: 每条样本有一个类别、任意多个类别，还是要预测的数值。默认由标签的形式决定。
  class_names: 各类别的名称，按模型输出的顺序排列。默认为数据中的标签排序后的结果。
  ref_model: dpo、kto 和 grpo 的参考模型。默认为训练开始时的模型。
  ref_adapters: 参考模型上的适配器。未设 ref_model 时默认为 adapters。
  dataset_shuffle: 每个 epoch 重新打乱样本。
  strict: 遇到损坏的样本时报错。关闭后则跳过并计数。
  temperature: "采样温度。0 表示总是选概率最高的 token。默认：模型自身的设置；`rlhf` 中为 0.9。"
  top_p: "只从累计概率达到此值的最可能 token 中采样。"
  top_k: "只从概率最高的这么多个 token 中采样。"
  max_completion_length: "训练时每条采样回复的最大 token 数。"
  log_completions: "把每条采样的回复写入运行目录下的 completions.jsonl。"
  num_generations: "用于 grpo：每个提示采样并比较多少条回复。"
  reward_funcs: "用于 grpo：奖励。可以是 `eval` 的评分（如 f1）、format、自己的 FILE.py:function，或 --external_plugins 中的名称。默认：适合每条样本答案的评分。"
  reward_model: "用于 grpo：奖励模型，例如 --rlhf_type rm 的训练结果。它的奖励排在 --reward_funcs 之后。"
  reward_weights: "用于 grpo：各奖励在求和时的权重。默认均为 1。"
  external_plugins: "用于 grpo：向 ms-swift 的 `orms` 注册奖励类的 Python 文件。"
  epsilon: "用于 grpo：token 概率下降超过此比例后，其梯度被裁剪。"
  epsilon_high: "用于 grpo：概率上升时的同一界限。默认等于 --epsilon。--loss_type cispo 时为概率比的上限，默认 5。"
  num_iterations: "用于 grpo：每一步在所采样的回复上更新多少次。"
  scale_rewards: "用于 grpo：优势除以同一提示的奖励标准差、整步的标准差，或不除。默认 group；rloo 为 none。"
  advantage_estimator: "用于 grpo：奖励与同一提示全部回复的均值比较，或（rloo）与其余回复的均值比较。"
  importance_sampling_level: "用于 grpo：裁剪每个 token 的概率比，或整条回复的概率比（GSPO）。"
  overlong_filter: "用于 grpo：不训练被 --max_completion_length 截断的回复。"
  teacher_model: "用于 gkd：教师模型。默认：运行开始时的模型本身，此时需要 teacher_prompt 列。"
  lmbda: "用于 gkd：用学生自己的回复（而非数据中的回复）训练的步数比例。"
  sft_alpha: "用于 gkd：在数据中的回复上附加的交叉熵损失的权重。"
  ignore_unused_text: 样本中有既不进入提示、也不参与训练的文本时仍继续。默认：拒绝该样本。
  read_pdf: PDF 按文本读取，还是按页面图像读取。pages 需要视觉语言模型。
  max_pixels: 把每张图像、每个页面和每帧视频缩小到不超过这么多像素。默认：图像保持原尺寸，PDF 页面为 2,000,000，视频帧最多 600,000。
  video_fps: 每秒视频抽取的帧数。
  video_max_frames: 每个视频最多抽取的帧数。这些帧均匀分布在整个视频中。
  freeze_vit: 保持视觉编码器不变。false：按 --tuner_type，用 LoRA 或全参数方式一并训练。
  freeze_aligner: 保持对齐模块不变，它把视觉编码器的输出映射为 token。false：一并训练。
  media_dir: 样本所引用的文件所在的目录。默认：数据文件所在的目录。
  dataset_encoding: 非 Unicode 文件的编码，如 gb18030 或 cp1252。
  dataset_num_proc: 分词线程数。默认每个核心一个，最多 8 个。
  dataset_cache_dir: 分词结果的缓存目录。默认为 $LONGSPAN_CACHE，否则为 $XDG_CACHE_HOME 或 ~/.cache 下的 longspan。

  num_train_epochs: 遍历数据的轮数。未设置且样本少于 34 条时，`sft` 最多训练 10 轮。
  max_steps: 优化器的总步数，优先于 num_train_epochs。
  per_device_train_batch_size: 每次前向计算的样本数。
  per_device_eval_batch_size: 验证时每次前向计算的样本数。
  gradient_accumulation_steps: 梯度累积次数。默认凑满每步 16 条样本；数据集较小时更少。
  seed: 初始化、数据顺序和 dropout 的随机种子。
  data_seed: 单独用于样本顺序、抽样和验证集划分的随机种子。默认为 seed。

  optim: 优化器。adamw_8bit 以 8 位保存状态。sgd 不带动量。
  learning_rate: 峰值学习率。默认为 1e-4，全参数微调为 1e-5；dpo 为其十分之一。
  lr_scheduler_type: 学习率调度方式，与 transformers 相同。
  lr_scheduler_kwargs: '调度方式自己的设置，如 cosine_with_min_lr 的 {"min_lr": 1e-6}。'
  warmup_ratio: 学习率预热所占的步数比例。
  warmup_steps: 改为给出预热的步数；小于 1 时表示比例。
  weight_decay: 矩阵的权重衰减。偏置和归一化层不衰减。
  adam_beta1: AdamW 一阶矩的衰减系数。
  adam_beta2: AdamW 二阶矩的衰减系数。
  adam_epsilon: AdamW 加在分母上的小量。
  max_grad_norm: 把梯度裁剪到此范数。0 表示关闭。

  engine: tiled：分块计算。stock：使用梯度检查点的原生模型，用于对比。
  tile_size: 每个进程上每层一次处理的 token 数，按整个批次计。
  offload: 激活值卸载到哪里。auto：只卸载放不下的部分。主机内存满后转到磁盘。
  offload_weights: 把各层的冻结权重放在主机内存，并提前一层取回。
  offload_dir: 本地高速磁盘上的目录。默认为临时目录。
  keep_attention: 保留注意力的输出；或者重算，只用一半的内存。
  overlap_groups: 序列并行时把注意力头分成几组交换，使通信与计算重叠。1：不重叠。auto：在 GPU 上计时后取 1、2、4 中最快的，CPU 上为 1。
  stream_kv: 同时卸载单层的 key 和 value。auto：需要时启用。
  device_memory: 每个设备按多少显存规划，如 24GiB。默认为当前空闲量。
  host_memory: 每台机器按多少主机内存规划。

  sequence_parallel_size: 分担同一条样本的设备数。任何数量都适用于任何模型。
  sequence_parallel_mode: 注意力前后交换的内容：用 token 换注意力头、收集全部 key 和 value，或两者的最佳组合。
  tp_size: 张量并行的设备数，切分每层的注意力头和 MLP。必须整除 K/V 头数。
  shard: 在各进程间切分优化器状态和梯度（ZeRO-2），或连同权重一起切分（ZeRO-3）。
  offload_optimizer: 把优化器状态及各分片放在主机内存，并在那里更新。
  ddp_timeout: 某个进程停滞超过这么多秒后，任务即结束。

  output_dir: 训练结果的保存位置。默认为 output/<模型名>。
  add_version: 写入新的 v0-<时间> 子目录。
  logging_steps: 每隔多少步记录一次日志，首末两步总会记录。
  save_strategy: 每 save_steps 步保存、每个 epoch 之后保存，或只在结束时保存。
  save_steps: 每隔多少步保存一次检查点，最后一步总会保存。
  save_minutes: 距上次保存超过多少分钟时也保存一次。这样的检查点会被下一个检查点取代。0 表示关闭。
  eval_strategy: 每 eval_steps 步验证、每个 epoch 之后验证，或不验证。默认在每次保存时验证。
  eval_steps: 每隔多少步验证一次，最后一步总会验证。默认为 save_steps。
  eval_on_start: 在第一步之前也验证一次。
  metric_for_best_model: 用来判断哪个检查点最好的验证指标。
  greater_is_better: 该指标是否越大越好。默认为 true，损失除外。
  load_best_model_at_end: 把最佳检查点而不是最后一个作为训练结果。
  early_stop_interval: 连续这么多次验证都不优于最好结果时，结束训练。0 表示关闭。
  save_total_limit: 保留的检查点数量。最新的和最好的总会保留。
  save_only_model: 不保存优化器状态。这样的检查点无法继续训练。
  allow_changed_data: 即使训练样本与检查点记录的不同，也继续训练。
  resume_from_checkpoint: 检查点目录，或 auto：output_dir 下最新的检查点。
  report_to: 除 logging.jsonl 外，指标还写到哪里。
  run_name: 任务在 wandb、SwanLab 或 MLflow 中的名称。默认为它的目录。
  project: 它在其中所属的项目（MLflow 的 experiment）。默认取相应的环境变量，否则为 longspan。
