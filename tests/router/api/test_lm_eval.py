"""lm-eval's client of OpenAI's API against its own transformers back end."""

import os

for switch in ("HF_DATASETS_OFFLINE", "HF_EVALUATE_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
    os.environ[switch] = "1"

import pytest  # noqa: E402

from tests.support.replies import assert_alike  # noqa: E402

QUESTIONS = [
    {"question": "the quick brown", "choices": ["fox", "dog jumps", "東京"], "answer": 0},
    {"question": "says hello to the", "choices": ["lazy dog", "world", "other"], "answer": 1},
    {"question": "naïve", "choices": ["over", "and then", "the the the"], "answer": 2},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question * 3}}"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "question",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False},
    },
}


def evaluate(model, task, **arguments):
    """Every answer that the model gave, and the task's metrics."""
    import datasets
    import lm_eval

    documents = datasets.DatasetDict(test=datasets.Dataset.from_list(QUESTIONS))
    config = {"task": task, "custom_dataset": lambda **_: documents, "test_split": "test", "doc_to_text": "question"}
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    outcome = lm_eval.simple_evaluate(
        model, tasks=[config | TASKS[task]], task_manager=manager, bootstrap_iters=0, **arguments
    )
    answers = [
        [list(each) if task == "choice" else each for (each,) in row["resps"]] for row in outcome["samples"][task]
    ]
    # The other two perplexities are exponentials of this.
    metrics = {name: value for name, value in outcome["results"][task].items() if "perplexity" not in name}
    return answers, metrics


@pytest.mark.parametrize(
    ("task", "chat"), [("choice", False), ("choice", True), ("rolling", False), ("generation", False)]
)
def test_results_match_the_hf_back_end(any_cluster, task, chat, monkeypatch):
    import lm_eval.tasks  # noqa: F401
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("no_proxy", "*")
    adds_bos = any_cluster.client.score("a").texts[0] == ""
    both = {"batch_size": 4, "add_bos_token": adds_bos and not chat}
    # Short enough that texts roll over several windows. The API client keeps back two tokens more than hf does.
    window = 16 if task == "rolling" else 256
    url = f"{any_cluster.http_url}/v1/completions"
    ours = LocalCompletionsAPI(model=any_cluster.model, base_url=url, max_length=window + 2, max_retries=1, **both)
    theirs = HFLM(any_cluster.model, device="cpu", dtype="float32", max_length=window, **both)
    answers, metrics = evaluate(ours, task, apply_chat_template=chat)
    assert len(answers) == len(QUESTIONS)
    if task == "generation" and adds_bos:
        # hf decodes an output apart from its prompt, so SentencePiece drops the space between them. Ours must join.
        assert any(text.startswith(" ") for (text,) in answers)
        answers = [[text.removeprefix(" ")] for (text,) in answers]
    assert_alike([answers, metrics], list(evaluate(theirs, task, apply_chat_template=chat)))
