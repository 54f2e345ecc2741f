"""Fine-tune a causal language model on a text file with Ray Train, the Hugging Face Trainer and DeepSpeed.

    python examples/finetune.py --model distilbert/distilgpt2 --data book.txt --zero 2 --storage s3://bucket/runs

Two lines differ from a stock job: ResilientTorchConfig and prepare_trainer. Run the same command again to resume.
"""

import argparse
import hashlib
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import torch
import transformers
from ray.train.torch import TorchTrainer
from ray.util.queue import Queue

from ray_resilience import ResilientTorchConfig
from ray_resilience.huggingface import prepare_trainer


def train(config: dict[str, Any]) -> None:
    args, blocks = config["args"], ray.get(config["blocks"])
    samples = [{"input_ids": block, "labels": block} for block in blocks]
    held_out = min(max(len(samples) // 10, 1), 32)
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    training_args = transformers.TrainingArguments(
        output_dir=tempfile.gettempdir(),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=args.learning_rate,
        eval_strategy="steps",
        eval_steps=args.save_every,
        save_steps=args.save_every,
        logging_strategy="no",
        load_best_model_at_end=True,
        use_cpu=not config["use_gpu"],
        deepspeed=deepspeed_config(args.zero, config["use_gpu"]),
        disable_tqdm=True,
        report_to="none",
    )
    start = StartingStep()
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        args=training_args,
        train_dataset=samples[held_out:],
        eval_dataset=samples[:held_out],
        processing_class=config["tokenizer"],
        data_collator=transformers.default_data_collator,
        callbacks=[start],
    )
    prepare_trainer(trainer).train()

    digests = [""] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(digests, digest(trainer.model, args.zero))
    state = trainer.state
    if trainer.is_world_process_zero():
        summary = {"start": start.step, "best": state.best_global_step, "loss": state.best_metric, "digests": digests}
        config["summaries"].put(summary)  # Result.return_value would need Ray 2.56.


def deepspeed_config(stage: int, use_gpu: bool) -> dict[str, Any] | None:
    if stage == 0:
        return None
    zero: dict[str, Any] = {"stage": stage, "stage3_gather_16bit_weights_on_model_save": True}
    if not use_gpu:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler, and most of a minute.
        deepspeed.init_distributed("gloo")  # On GPUs, TrainingArguments does this. ZeRO-3 needs it to load the model.
        zero["reduce_bucket_size"] = 10_000_000
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
        "gradient_clipping",
    )
    return {"zero_optimization": zero, **dict.fromkeys(automatic, "auto")}


def digest(model: torch.nn.Module, stage: int) -> str:
    result = hashlib.sha256()
    for parameter in model.parameters():
        if stage == 3:
            from deepspeed.utils import safe_get_full_fp32_param

            parameter = safe_get_full_fp32_param(parameter)
        result.update(parameter.detach().float().cpu().numpy().tobytes())
    return result.hexdigest()[:16]


class StartingStep(transformers.TrainerCallback):
    step = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.step = state.global_step


class FailureLog(ray.train.UserCallback):
    """Runs in Ray's controller, and passes each attempt's failure on to the driver."""

    def __init__(self) -> None:
        self.failures = Queue(actor_options={"num_cpus": 0})

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        died = [rank for rank, error in worker_exceptions.items() if hasattr(error, "health_check_failure")]
        rank = min(died or worker_exceptions)
        what = "its worker process died" if died else str(worker_exceptions[rank]).partition("\n")[0]
        self.failures.put(f"rank {rank}: {what}")


def read_blocks(path: Path, tokenizer: Any, length: int, at_least: int) -> torch.Tensor:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read --data {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"--data {path} is not UTF-8 (at byte {error.start}). Convert it, with iconv -t UTF-8 for example.")
    if "\0" in text:
        sys.exit(f"--data {path} holds NUL bytes, so it is UTF-16 or no text at all. Save it as UTF-8.")
    tokens = tokenizer(text, verbose=False)["input_ids"]
    if len(tokens) < length * at_least:
        sys.exit(f"--data {path} has {len(tokens)} tokens, and these settings need at least {length * at_least}.")
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder that all nodes see")
    parser.add_argument("--data", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--zero", type=int, choices=range(4), default=2, help="the ZeRO stage; 0 is plain DDP")
    parser.add_argument("--workers", type=positive, default=2)
    parser.add_argument("--storage", default="~/ray_results", help="a URI, or a folder that all nodes see")
    parser.add_argument("--gpus", help='the GPUs to use, such as "2,3" or "idle"; by default any')
    parser.add_argument("--address", help="a running Ray cluster; by default one is started here")
    parser.add_argument("--name", help="the run to start or resume; by default named after the data and settings")
    parser.add_argument("--local-dir", help="a folder on each node's own disk for checkpoints")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--save-every", type=positive, default=10)
    parser.add_argument("--batch-size", type=positive, default=4, help="per worker")
    parser.add_argument("--length", type=positive, default=64, help="tokens per sample")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    args = parser.parse_args()
    # Workers have another working directory.
    if os.path.isdir(args.model):
        args.model = os.path.abspath(args.model)
    if "://" not in args.storage:
        args.storage = os.path.abspath(os.path.expanduser(args.storage))
    return args


def main() -> None:
    args = parse_arguments()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load --model {args.model}: {error}")
    blocks = read_blocks(args.data, tokenizer, args.length, at_least=args.workers * args.batch_size + 2)
    settings = (args.model, args.zero, args.workers, args.steps, args.save_every, args.batch_size, args.learning_rate)
    fingerprint = hashlib.sha256(repr((settings, args.length)).encode() + blocks.numpy().tobytes()).hexdigest()[:8]
    args.name = args.name or f"{Path(args.model).name}-{args.data.stem}-{fingerprint}"
    try:
        torch_config = ResilientTorchConfig(timeout_s=600, allowed_gpus=args.gpus, local_dir=args.local_dir)
    except ValueError as error:
        sys.exit(str(error))
    ray.init(address=args.address)
    use_gpu = bool(args.gpus or ray.cluster_resources().get("GPU"))
    log, summaries = FailureLog(), Queue(actor_options={"num_cpus": 0})
    config = {"args": args, "blocks": ray.put(blocks), "tokenizer": tokenizer, "use_gpu": use_gpu}

    result = TorchTrainer(
        train,
        train_loop_config={**config, "summaries": summaries},
        torch_config=torch_config,
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=use_gpu),
        run_config=ray.train.RunConfig(
            name=args.name,
            storage_path=args.storage,
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(
                num_to_keep=1, checkpoint_score_attribute="eval_loss", checkpoint_score_order="min"
            ),
            callbacks=[log],
        ),
    ).fit()

    summary = summaries.get_nowait_batch(summaries.size())[-1]
    failures = log.failures.get_nowait_batch(log.failures.size())
    ray.shutdown()
    with result.checkpoint.filesystem.open_input_stream(f"{result.checkpoint.path}/manifest.json") as manifest:
        best = json.load(manifest)["best"]
    print(f"\nFailures    {'; '.join(failures) or 'none'}")
    print(f"Resumed at  {'step ' + str(summary['start']) if summary['start'] else 'nothing to resume from'}")
    print(f"Best step   {summary['best']} of {args.steps}, eval_loss {summary['loss']:.4f}")
    for rank, weights in enumerate(summary["digests"]):
        print(f"Rank {rank:<6} weights {weights}")
    print(f"Model       {args.storage.rstrip('/')}/{args.name}/{best}/checkpoint")


if __name__ == "__main__":
    main()
