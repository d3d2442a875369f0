"""What the tools share: users' files, chat prompts and work folders."""
