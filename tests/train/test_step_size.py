"""Small data sets get enough updates, and a document's questions share a step."""

import pytest

import longspan
from longspan.options.resolve import check_values, complete
from longspan.train.setup import set_up
from tests.helpers import SMOLLM, chat, read_log, with_notices, write_jsonl

LEASE = {
    "Who pays for repairs?": "The tenant.",
    "How long is the notice period?": "Ninety days.",
    "When is the rent due?": "On the first of the month.",
    "How much is the deposit?": "Two months' rent.",
    "Are pets allowed?": "Only cats.",
    "Who insures the building?": "The landlord.",
    "Can the flat be sublet?": "No.",
    "When does the lease end?": "In March.",
    "Which law applies?": "English law.",
    "Where are disputes heard?": "In London.",
}


@pytest.fixture
def defaults(options):
    return {name: options[name] for name in ("model", "dataset", "output_dir")}


@pytest.mark.parametrize(
    ("rows", "flags", "size"),
    [
        (10, {}, 1),
        (200, {}, 6),
        (600, {}, 16),
        (10, {"num_train_epochs": 40}, 4),
        (10, {"per_device_train_batch_size": 2}, 2),
        (10, {"max_steps": 30}, 16),
        (10, {"gradient_accumulation_steps": 16}, 16),
    ],
    ids=str,
)
def test_a_small_set_gets_fewer_rows_a_step_unless_the_user_has_chosen(defaults, rows, flags, size):
    write_jsonl(defaults["dataset"], [chat(f"{x}?", "Yes.") for x in range(rows)])
    assert set_up(defaults | flags).steps.size == size


@pytest.mark.parametrize(("rows", "updates"), [(2, 20), (10, 100), (25, 100), (40, 120)])
def test_a_tiny_set_gets_more_epochs_too(defaults, rows, updates):
    write_jsonl(defaults["dataset"], [chat(f"{x}?", "Yes.") for x in range(rows)])
    assert set_up(defaults).steps.total == longspan.plan(**defaults)["steps"] == updates


def test_plan_and_a_resumed_run_have_the_same_steps(defaults):
    run = longspan.sft(**defaults, num_train_epochs=1)
    assert (run.checkpoint.name, longspan.plan(**defaults, num_train_epochs=1)["steps"]) == ("checkpoint-5", 5)
    assert longspan.sft(resume_from_checkpoint=run.checkpoint, max_steps=7).checkpoint.name == "checkpoint-7"
    assert read_log(run.output_dir)[-1]["epoch"] == 1.4


def test_a_run_of_too_few_updates_says_so_with_a_remedy_that_works(defaults):
    (notice,) = with_notices(set_up, defaults | {"num_train_epochs": 3})[1]
    assert "only 15 updates" in notice
    assert notice.endswith("--num_train_epochs 20.")
    setup, notices = with_notices(set_up, defaults | {"num_train_epochs": 20})
    assert (setup.steps.total, notices) == (100, [])


@pytest.mark.parametrize(
    ("questions", "flags", "is_grouped"),
    [
        (8, {}, True),
        (8, {"packing": True, "max_length": 500, "gradient_accumulation_steps": 2}, True),
        (1, {}, False),
        (8, {"dataset_shuffle": False}, False),
        (8, {"share_prefix": False}, False),
        (8, {"group_by_prefix": False}, False),
    ],
    ids=str,
)
def test_questions_are_grouped_wherever_that_saves_much(defaults, questions, flags, is_grouped):
    asked = [{"question": f"{x}?", "answer": "Yes."} for x in range(questions)]
    write_jsonl(defaults["dataset"], [{"document": f"Lease {x}. " * 20, "qas": asked} for x in range(70)])
    setup = set_up(defaults | flags)
    assert setup.options.group_by_prefix is is_grouped
    assert setup.saving.share < 0.5 or not is_grouped


@pytest.mark.hub
@pytest.mark.exhaustive
def test_a_real_model_learns_ten_rows_with_every_default(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": x, "answer": y} for x, y in LEASE.items()])
    run = longspan.sft(model=SMOLLM, dataset=rows, output_dir=tmp_path / "run")
    with longspan.load(adapters=run.checkpoint, temperature=0, max_new_tokens=10) as model:
        replies = {question: model.ask(question).response for question in LEASE}
    assert len(replies.items() & LEASE.items()) >= 6, replies


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ({}, 1e-4),
        ({"rlhf_type": "orpo"}, 1e-4),
        ({"rlhf_type": "dpo"}, 1e-5),
        ({"rlhf_type": "dpo", "tuner_type": "full"}, 1e-6),
    ],
)
def test_dpo_learns_at_a_tenth_of_the_rate(flags, rate):
    assert complete(check_values({"model": "m", "dataset": "d"} | flags)).learning_rate == rate
