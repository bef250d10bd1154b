"""Where the command starts. It imports nothing up front, so that it is ready for an early Ctrl-C."""


def main() -> None:
    try:
        from elastic_agent.cli.app import run

        run()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
