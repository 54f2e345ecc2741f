import re

import transformers

from examples import plain_loop, raw_deepspeed
from testbed import demo, finetuning


def test_the_demo_survives_its_kill_and_ends_on_the_best_model(cluster, tmp_path):
    demo.write_small_model(tmp_path / "model")
    arguments = [*demo.SMALL_MODEL_ARGUMENTS, "--steps=80", "--save-every=10", "--zero=3"]
    summary = demo.run_example(cluster, tmp_path, str(tmp_path / "model"), arguments)

    assert re.search(r"Failures +rank \d: ", summary)
    assert int(re.search(r"Resumed at +step (\d+)", summary)[1]) >= 20
    model = transformers.AutoModelForCausalLM.from_pretrained(re.search(r"Model +(.*)", summary)[1])
    assert re.findall(r"Rank \d +weights (\w+)", summary) == [finetuning.digest(model)] * 2


def test_the_plain_and_raw_deepspeed_loops_learn_and_resume(job):
    def train():
        plain_loop.train({"epochs": 2})
        plain_loop.train({"epochs": 4})

    result = job.fit(train, run={"name": "plain"})
    assert [metrics["epoch"] for _, metrics in result.best_checkpoints] == [0, 1, 2, 3]
    assert result.metrics["loss"] < 0.1

    def train_with_deepspeed():
        raw_deepspeed.train({"steps": 50})
        raw_deepspeed.train({"steps": 300})

    result = job.fit(train_with_deepspeed, run={"name": "deepspeed"})
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [50, 100, 150, 200, 250, 300]
    assert result.metrics["loss"] < 0.1
