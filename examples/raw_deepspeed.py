"""DeepSpeed without the Trainer. The engine writes its own files into a local folder, and reads them from one.

python examples/raw_deepspeed.py --storage s3://bucket/runs
"""

import argparse
import os

import ray.train
import ray.train.torch
import torch

from ray_resilience import Checkpointer, ResilientTorchConfig


def train(config: dict[str, int]) -> None:
    import deepspeed

    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It needs a compiler, and most of a minute.
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
        config={"train_micro_batch_size_per_gpu": 32, "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**6}},
    )

    checkpointer = Checkpointer()
    if (latest := checkpointer.latest()) is not None:
        engine.load_checkpoint(latest)
        print(f"Resumed at step {engine.global_steps}")

    while engine.global_steps < config["steps"]:
        generator = torch.Generator().manual_seed(engine.global_steps * engine.world_size + engine.global_rank)
        inputs = torch.randn(32, 1, generator=generator).to(engine.device)
        loss = torch.nn.functional.mse_loss(engine(inputs), torch.sin(2 * inputs))
        engine.backward(loss)
        engine.step()
        if engine.global_steps % 50 == 0 or engine.global_steps == config["steps"]:
            with checkpointer.folder(engine.global_steps, metrics={"step": engine.global_steps, "loss": loss}) as path:
                engine.save_checkpoint(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", default=os.path.expanduser("~/ray_results"), help="a URI or an absolute path")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    ray.init()
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"steps": args.steps},
        torch_config=ResilientTorchConfig(timeout_s=600),
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu="GPU" in ray.cluster_resources()),
        run_config=ray.train.RunConfig(
            "raw-deepspeed", args.storage, failure_config=ray.train.FailureConfig(max_failures=3)
        ),
    ).fit()
    print(f"Finished with {result.metrics} in {result.checkpoint.path}")


if __name__ == "__main__":
    main()
