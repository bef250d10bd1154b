"""Which network interface the agent names to gloo and NCCL."""

import pytest

from elastic_agent.agent import loop


@pytest.mark.parametrize(
    ("device", "variable", "file", "chosen"),
    [
        ("0", None, "# NCCL_SOCKET_IFNAME=ib0", "=lo"),
        ("0", "ib0", "", None),
        ("0", None, "NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0", None),
        (None, None, "", None),
    ],
)
def test_nccl_gets_gloos_interface_unless_the_node_names_one(monkeypatch, tmp_path, device, variable, file, chosen):
    (settings := tmp_path / "nccl.conf").write_text(file)
    monkeypatch.setenv("NCCL_CONF_FILE", str(settings))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", variable)
    named = loop._interfaces(loop.Host("a", "127.0.0.1", device))
    assert (named["GLOO_SOCKET_IFNAME"], named.get("NCCL_SOCKET_IFNAME")) == ("lo", chosen)
