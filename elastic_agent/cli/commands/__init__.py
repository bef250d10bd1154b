"""The commands. Each imports Ray, torch and boto3 only when it runs, so that help is quick."""
