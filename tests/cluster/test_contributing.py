"""The fault test that CONTRIBUTING.md gives as an example passes."""

import re

from testbed.cluster import REPOSITORY


def test_the_example_of_a_fault_test(job, weights):
    (code,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "CONTRIBUTING.md").read_text(), re.S)
    variables = {"__name__": "contributing"}
    exec(compile(code, "CONTRIBUTING.md", "exec"), variables)
    variables["test_a_killed_worker_resumes_with_the_right_weights"](job, weights)
