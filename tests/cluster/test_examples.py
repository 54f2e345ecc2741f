import re

import transformers

from testbed import demo, finetuning


def test_the_demo_survives_its_kill_and_ends_on_the_best_model(cluster, tmp_path):
    demo.write_small_model(tmp_path / "model")
    arguments = [*demo.SMALL_MODEL_ARGUMENTS, "--steps=80", "--save-every=10", "--zero=3"]
    summary = demo.run_example(cluster, tmp_path, str(tmp_path / "model"), arguments)

    assert re.search(r"Failures +rank \d: ", summary)
    assert int(re.search(r"Resumed at +step (\d+)", summary)[1]) >= 20
    model = transformers.AutoModelForCausalLM.from_pretrained(re.search(r"Model +(.*)", summary)[1])
    assert re.findall(r"Rank \d +weights (\w+)", summary) == [finetuning.digest(model)] * 2
