"""The example fine-tunes a real model under ZeRO-2 through a killed worker."""

import re
import sys
from collections.abc import Iterator

import huggingface_hub
import transformers

from release_tests.bench import Bench
from release_tests.results import Check
from testbed import demo, finetuning

MODEL = "distilbert/distilgpt2"


def run(bench: Bench) -> Iterator[Check]:
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    arguments = ["--zero=2", "--steps=10", "--save-every=2", "--batch-size=1", "--length=32"]
    summary = demo.run_example(bench.own_cluster, bench.scratch, MODEL, arguments)
    fields = dict(re.findall(r"^(\S+(?: \S+)?) {2,}(.*)$", summary, re.MULTILINE))
    loaded = finetuning.digest(transformers.AutoModelForCausalLM.from_pretrained(fields["Model"]))
    recovered = "died" in fields["Failures"] and fields["Resumed at"].startswith("step")
    passed = recovered and fields["Rank 0"] == fields["Rank 1"] == f"weights {loaded}"
    observed = f"{fields['Failures']}; resumed at {fields['Resumed at']}; best step {fields['Best step']}"
    observed += f"; Python {sys.version.partition(' (')[0].strip(' |')}"
    yield Check(f"{MODEL}: from_pretrained gives the weights that both ranks ended on", passed, observed)
