import re

import transformers

from examples import plain_loop, raw_deepspeed
from ray_resilience.checkpoint.worker import session
from testbed import demo, finetuning


def test_the_demo_survives_its_kill_and_ends_on_the_best_model(cluster, tmp_path):
    demo.write_small_model(tmp_path / "model")
    arguments = [*demo.SMALL_MODEL_ARGUMENTS, "--steps=80", "--save-every=10", "--zero=3"]
    summary = demo.run_example(cluster, tmp_path, str(tmp_path / "model"), arguments)

    assert re.search(r"Failures +rank \d: ", summary)
    assert int(re.search(r"Resumed at +step (\d+)", summary)[1]) >= 20
    assert float(re.search(r"Recovery +([\d.]+) s from the kill", summary)[1]) > 0
    model = transformers.AutoModelForCausalLM.from_pretrained(re.search(r"Model +(.*)", summary)[1])
    assert re.findall(r"Rank \d +weights (\w+)", summary) == [finetuning.digest(model)] * 2


def test_the_plain_and_raw_deepspeed_loops_learn_and_resume(job):
    def train():
        plain_loop.train({"epochs": 2})
        plain_loop.train({"epochs": 4})
        session.current().series += 1  # So that the next example starts afresh, as in a run of its own.
        raw_deepspeed.train({"steps": 50})
        raw_deepspeed.train({"steps": 300})

    saved = [metrics for _, metrics in job.fit(train).best_checkpoints]
    assert [metrics["epoch"] for metrics in saved[:4]] == [0, 1, 2, 3]
    assert [metrics["step"] for metrics in saved[4:]] == [50, 100, 150, 200, 250, 300]
    assert saved[3]["loss"] < 0.1 and saved[-1]["loss"] < 0.1
