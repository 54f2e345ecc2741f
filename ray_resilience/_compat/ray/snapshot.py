"""Ray Train's stored list of checkpoints. Importing Ray would cost a command line seconds."""

import json

FILE = "checkpoint_manager_snapshot.json"


def names_in(snapshot: bytes) -> list[str]:
    try:
        return [str(result["checkpoint_dir_name"]) for result in json.loads(snapshot)["checkpoint_results"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(
            f"Ray cannot read it, and stock Ray will not start this run until it is removed ({error})"
        ) from error
