"""What a person looks at after a run: groups, questions, the report and the summary."""
