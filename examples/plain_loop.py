"""A plain PyTorch loop that saves after every epoch and resumes by itself. Needs no extras.

python examples/plain_loop.py --storage s3://bucket/runs
"""

import argparse
import os

import ray.train
import ray.train.torch
import torch

from ray_resilience import Checkpointer, PerRank, ResilientTorchConfig, RngState


def train(config: dict[str, int]) -> None:
    torch.manual_seed(ray.train.get_context().get_world_rank())
    layers = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    model = ray.train.torch.prepare_model(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)

    checkpointer = Checkpointer()
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": PerRank(RngState())}
    last_epoch = checkpointer.restore(state)  # None on a new run. 0 is an epoch.

    for epoch in range(0 if last_epoch is None else last_epoch + 1, config["epochs"]):
        for _ in range(100):
            inputs = torch.randn(32, 1, device=ray.train.torch.get_device())
            loss = torch.nn.functional.mse_loss(model(inputs), torch.sin(2 * inputs))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()
        checkpointer.save(epoch, state, metrics={"epoch": epoch, "loss": loss})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", default=os.path.expanduser("~/ray_results"), help="a URI or an absolute path")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    ray.init()
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"epochs": args.epochs},
        torch_config=ResilientTorchConfig(timeout_s=600),
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu="GPU" in ray.cluster_resources()),
        run_config=ray.train.RunConfig(
            "plain-loop", args.storage, failure_config=ray.train.FailureConfig(max_failures=3)
        ),
    ).fit()
    print(f"Finished with {result.metrics} in {result.checkpoint.path}")


if __name__ == "__main__":
    main()
