"""A plain Ray program, laid out as RL trainers are: a learner and two rollout actors, on allowed GPUs only.

python examples/rl_placement.py --gpus 2,3 --address auto
"""

import argparse

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import ray_resilience

ROLES = {"learner": 1, "rollout 0": 0.5, "rollout 1": 0.5}


def place_roles(gpus: str | None) -> dict[str, list[str]]:
    class Role:
        def gpus(self) -> list[str]:
            return [str(gpu) for gpu in ray.get_gpu_ids()]

    group = ray_resilience.placement_group([{"GPU": share} for share in ROLES.values()], allowed_gpus=gpus)
    try:
        actors = {}
        for index, (role, share) in enumerate(ROLES.items()):
            strategy = PlacementGroupSchedulingStrategy(group, index)
            actors[role] = ray.remote(Role).options(num_cpus=0, num_gpus=share, scheduling_strategy=strategy).remote()
        return {role: ray.get(actor.gpus.remote(), timeout=600) for role, actor in actors.items()}
    finally:
        ray.util.remove_placement_group(group)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", default="idle", help='such as "2,3"; by default those that nobody uses')
    parser.add_argument("--address")
    args = parser.parse_args()
    ray.init(address=args.address)
    for role, gpus in place_roles(args.gpus).items():
        print(f"{role}: GPU {','.join(gpus)}")
