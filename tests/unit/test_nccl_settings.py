import os

import pytest

from ray_resilience.errors import ConfigError
from ray_resilience.runtime import worker
from ray_resilience.settings import Settings
from ray_resilience.timeouts import groups, nccl


def test_explicit_wins_over_the_node_which_wins_over_the_driver():
    driver = {"NCCL_A": "driver", "NCCL_B": "driver", "TORCH_NCCL_C": "driver", "NCCL_D": "driver", "PATH": "/bin"}
    resolved = nccl.resolve({"NCCL_A": "explicit"}, {"NCCL_A": "node", "NCCL_B": "node"}, driver, node_files={"NCCL_D"})
    assert resolved == {"NCCL_A": "explicit", "NCCL_B": "node", "TORCH_NCCL_C": "driver"}


@pytest.mark.parametrize(
    "name",
    [
        *("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_HOSTID", "NCCL_TOPO_FILE", "NCCL_VERSION"),
        *("NCCL_NET_PLUGIN", "NCCL_TUNER_PLUGIN", "NCCL_DEBUG_FILE", "NCCL_PROXY_CPUSET", "NCCL_IBVERBS_LIB"),
        *("NCCL_HOME", "NCCL_ROOT", "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"),
    ],
)
def test_host_specific_settings_travel_only_when_asked_for(name):
    assert nccl.resolve({}, {}, {name: "1"}) == {}
    assert nccl.resolve({name: "1"}, {}, {}) == {name: "1"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NCCL_P2P_LEVEL", "PXB"),
        ("NCCL_P2P_LEVEL", "2"),
        ("NCCL_DEBUG", "info"),
        ("NCCL_BUFFSIZE", "0x100"),
        ("NCCL_NEW", "x"),
        ("NCCL_DEBUG", "OFF"),
        ("NCCL_DEBUG", ""),
        ("NCCL_P2P_LEVEL", ""),
        ("NCCL_P2P_DISABLE", "false"),
        ("NCCL_IB_DISABLE", ""),
        ("NCCL_SOME_PLUGINS_FEATURE_ENABLE", "true"),
        ("TORCH_NCCL_BLOCKING_WAIT", "True"),
        ("TORCH_FR_BUFFER_SIZE", "0"),
    ],
)
def test_values_that_nccl_honours_pass(name, value):
    assert nccl.checked({name: value}) == {name: value}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("NCCL_P2P_DISABLE", "true"),
        ("NCCL_BUFFSIZE", "4M"),
        ("NCCL_IB_TIMEOUT", "off"),
        ("NCCL_DEBUG", "WARNING"),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "false"),
        ("TORCH_NCCL_BLOCKING_WAIT", "on"),
        ("TORCH_FR_BUFFER_SIZE", "0x100"),
    ],
)
def test_values_that_would_do_something_else_are_refused(name, value):
    with pytest.raises(ConfigError, match=f"{name}='{value}'"):
        nccl.checked({name: value})


def test_what_holds_on_any_machine_travels_and_no_path_does():
    portable = {
        "TORCH_FR_BUFFER_SIZE": "9",
        "NCCL_NET_PLUGIN": "none",
        "NCCL_DEBUG_FILE": "/dev/stderr",
        "TORCH_NCCL_RANKS_PER_ROOT": "64",
    }
    assert nccl.resolve({}, {}, {**portable, "NCCL_SOME_PLUGINS_CONFIG": "/home/me/tuner.conf"}) == portable


def test_an_empty_value_takes_away_a_setting_that_torch_could_not_parse(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_BLOCKING_WAIT": "1", "NCCL_DEBUG": "INFO"})
    nccl.apply(nccl.resolve({"TORCH_NCCL_BLOCKING_WAIT": "", "NCCL_DEBUG": ""}, os.environ, {}))
    assert os.environ == {"NCCL_DEBUG": ""}


def test_a_nodes_config_file_counts_as_its_own_values(tmp_path, monkeypatch):
    (tmp_path / "nccl.conf").write_text("# NCCL_ALGO=Ring\nNCCL_PROTO=LL\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    assert "NCCL_PROTO" in nccl.names_in_config_files()
    assert "NCCL_ALGO" not in nccl.names_in_config_files()


def test_an_export_that_nccl_would_ignore_stops_an_nccl_job():
    plan = worker.Plan(Settings(1, 1, "/"), 1, 2, None, "nccl", "1", {}, {"NCCL_P2P_LEVEL": "nvl"})
    with pytest.raises(ConfigError, match=r"rank 1 on host.*NCCL_P2P_LEVEL='nvl'.*'NVL'"):
        worker.set_up(plan, 1, "rank 1 on host")
    assert "NCCL_P2P_LEVEL" not in os.environ


def test_timeouts_that_do_nothing_point_to_the_one_that_does():
    warnings = groups.ineffective_timeouts({"DEEPSPEED_TIMEOUT": "400", "NCCL_IB_TIMEOUT": "22"}, 600)
    assert len(warnings) == 1
    assert "DEEPSPEED_TIMEOUT=400 does nothing" in warnings[0] and "timeout_s=...), now 600 s" in warnings[0]
