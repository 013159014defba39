"""The rules for the options of classifiers and reward models, which put a small new head in place of the LM head."""

from collections.abc import Iterator

from longspan.options.schema import WorkloadOptions

SINGLE, MULTIPLE, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
OF_CLASSES = ("num_labels", "problem_type", "class_names")
# The options, and the command, that ask for each kind of head.
AS_CLASSIFIER, AS_REWARD_MODEL = {"task_type": "seq_cls", "rlhf_type": None}, {"rlhf_type": "rm"}
TRAINS_CLASSIFIER, TRAINS_REWARD_MODEL = "`longspan sft --task_type seq_cls`", "`longspan rlhf --rlhf_type rm`"


def is_reward_model(options: WorkloadOptions) -> bool:
    return options.rlhf_type == "rm"


def head_problems(options: WorkloadOptions) -> Iterator[str]:
    """Yield an error for each contradiction that needs neither the model nor the data to be seen."""
    names, count = options.class_names, options.num_labels
    if options.task_type == "seq_cls" and not options.objective.has_head:
        yield f"--rlhf_type {options.rlhf_type} trains a language model. Leave out --task_type, or use --rlhf_type rm."
    elif not options.objective.has_head:
        for name in (name for name in OF_CLASSES if getattr(options, name)):
            yield f"--{name} is for a classifier. Add --task_type seq_cls, or leave it out."
    elif is_reward_model(options) and (names or options.problem_type or (count or 1) > 1):
        yield "A reward model gives one number. Leave out --num_labels, --problem_type and --class_names."
    elif len(set(names)) < len(names):
        yield "--class_names has a name twice. Give each once."
    elif names and count and len(names) != count:
        yield f"--class_names has {len(names)} names, and --num_labels is {count}. Leave out --num_labels."
    elif options.problem_type == SINGLE and (len(names) or count) == 1:
        yield "A choice needs at least 2 classes. For one number, use --problem_type regression."
    if options.objective.has_head:
        if options.packing:
            yield "A classifier's rows are not packed. Leave out --packing, and raise --per_device_train_batch_size."
        if options.router_aux_loss_coef:
            yield "Classifiers and reward models train without a load-balancing loss. Leave out --router_aux_loss_coef."
        if options.loss_scale.startswith("all"):
            yield "A classifier has no loss on tokens. Use `longspan sft`, without --loss_scale."
