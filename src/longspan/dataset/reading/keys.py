"""The key names that are recognised in a record, by role. To accept another name, add it here and to docs/data.md."""

TURNS = ("messages", "conversations", "conversation")
CORPUS = ("text", "content")
PLAIN = (*CORPUS, "document")
# In a table, the cells of these keys may spell a list.
DOCUMENT_LISTS = (
    *("contexts", "ctxs", "documents", "docs", "passages", "paragraphs", "sections", "full_text", "transcripts"),
    "meeting_transcripts",
)
DOCUMENTS = (
    *(*PLAIN, *DOCUMENT_LISTS, "context", "doc", "passage", "article", "contract", "report", "story", "chapter"),
    *("dialogue", "transcript"),
)
FILES = (
    "file",
    "files",
    "filename",
    "file_name",
    "filenames",
    "file_names",
    "path",
    "filepath",
    "file_path",
    "pdf",
    "attachment",
    "attachments",
)
_SPELLED = ("", "s", "_path", "_paths", "_file", "_files", "_name", "_url")
IMAGES = tuple(word + ending for word in ("image", "img", "picture", "photo") for ending in _SPELLED)
VIDEOS = tuple("video" + ending for ending in _SPELLED)
QUESTIONS = ("question", "query", "prompt", "instruction", "problem")
BESIDE_INSTRUCTION = ("input", "context")  # Alpaca and Dolly leave these empty where there is no document
SUMMARIES = ("summary", "highlights", "abstract")
OPTION_NUMBERS = {"answer_from_0": 0, "answer_from_1": 1}  # roles that say where the numbers of options begin
ANSWERS = (
    *("answer", "answers", "response", "completion", "output", "reply", "target", "solution", *SUMMARIES),
    *("answerkey", "answer_key", "correct_answer", *OPTION_NUMBERS),
)
REASONING = (
    *("reasoning_content", "reasoning", "thinking", "think", "thought", "thoughts", "rationale", "cot", "complex_cot"),
    *("cot_content", "chain_of_thought", "reasoning_trace"),
)
CHOICES = ("choices", "options", "answer_choices", "answer_options")
SYSTEM = ("system", "system_prompt")
TOOLS = ("tools", "functions", "available_tools")
TEMPLATE_VARIABLES = ("enable_thinking", "reasoning_effort")  # any key inside `chat_template_kwargs` is one too

# A document's questions: as objects or pairs under one key, or as a list beside a list of answers.
QUESTION_SETS = ("qas", "qa", "qa_pairs", "qa_list", "qna", "question_answer_pairs", "questions_and_answers")
QUESTION_LISTS = ("questions", "queries", "prompts", "instructions", "problems")
ANSWER_LISTS = ("answers", "responses", "completions", "outputs", "replies", "targets", "solutions")

# Keys that mask or weight a row, a turn or a part of a turn. True means "train on this", except for `masked`.
WEIGHTS = (
    *("weight", "loss", "loss_scale", "loss_mask", "loss_weight", "sample_weight", "step_loss_mask", "train"),
    *("training", "trainable", "train_on", "masked"),
)
FACTORS = ("loss_scale", "loss_weight", "sample_weight")  # only these may hold numbers other than 0 and 1
# Keys that hold a list of weights, each with the key for a single weight.
WEIGHT_LISTS = {"weights": "weight", "loss_masks": "loss_mask", "loss_weights": "loss_weight"}
TOKEN_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
TOKEN_WEIGHTS = ("loss_scale", "loss_weight", "loss_weights", "weight", "weights", "token_weights")
VERDICTS = ("label", "kto_tag", "kto_label", "desirable", "is_desirable", "preferred", "is_preferred", "thumbs_up")
CLASSES = ("label", "label_name", "label_text", "class", "class_label", "class_name", "sentiment")  # class labels
# A short text under one of these keys says what the row is or where it came from. It is not a part of the example.
LABELS = ("title", "name", "source", "license", "licence", "author", "authors", "category", "topic", "subject")

# Keys that clearly hold part of an example. A record is refused if its layout would ignore one of them.
CONTENT = {
    *(*TURNS, *DOCUMENTS, *QUESTIONS, *ANSWERS, *CHOICES, *SYSTEM, *TOOLS, *QUESTION_LISTS, *QUESTION_SETS),
    *("history", "input", "labels", "attention_mask"),
}
CHOSEN = ("chosen", "chosen_response", "chosen_messages", "preferred_output")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
TEACHER_PROMPT = "teacher_prompt"
PAIRED_IDS = ("prompt_ids", "chosen_ids", "rejected_ids")
PAIRED = {*CHOSEN, *REJECTED, *PAIRED_IDS[1:]}
KNOWN = {
    *CONTENT,
    *PAIRED,
    *REASONING,
    *ANSWER_LISTS,
    *PAIRED_IDS,
    *FACTORS,
    *FILES,
    *IMAGES,
    *VIDEOS,
    TEACHER_PROMPT,
    "input_ids",
    "loss_mask",
}
