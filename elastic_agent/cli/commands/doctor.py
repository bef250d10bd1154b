"""`elastic-train doctor`: checks an AWS account before anything is billed."""

import shlex
from collections import Counter
from pathlib import Path

import typer

from elastic_agent.aws import cluster_file
from elastic_agent.cli.parameters import Cluster
from elastic_agent.cli.render import phrases
from elastic_agent.cli.render.display import say
from elastic_agent.protocol.errors import ElasticError


def doctor(cluster: Cluster = None) -> None:
    """Check that the AWS account can run the cluster file. Nothing is launched."""
    if cluster is None and not cluster_file.DEFAULT.exists():
        raise ElasticError("There is no cluster.yaml here. Run `elastic-train init`, or give --cluster.")
    if not report(cluster or cluster_file.DEFAULT):
        raise typer.Exit(1)


def report(file: Path) -> bool:
    """Prints each finding as it comes, and returns whether none has failed."""
    from elastic_agent.aws.doctor import examine  # Imports boto3, which is slow.

    verdicts = Counter[str]()
    for finding in examine(file):
        verdicts[finding.verdict] += 1
        label = "FAILED" if finding.verdict == "failed" else finding.verdict
        say(f"  {label:<9}  {finding.subject}: {finding.text}".replace("\n", "\n" + " " * 15))
    if failed := verdicts["failed"]:
        again = "" if file == cluster_file.DEFAULT else f" --cluster {shlex.quote(str(file))}"
        say(f"{phrases.count(failed, 'check')} failed. Put that right, and then run: elastic-train doctor{again}")
    else:
        unchecked = f", and {verdicts['unchecked']} could not be made" if verdicts["unchecked"] else ""
        say(f"No check failed{unchecked}. Start the cluster with: ray up {shlex.quote(str(file))}")
    return not failed
