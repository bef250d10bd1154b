"""The command's entry point. It imports nothing up front, so that an early Ctrl-C gives no traceback."""


def main() -> None:
    try:
        from elastic_agent.cli.app import run

        run()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
