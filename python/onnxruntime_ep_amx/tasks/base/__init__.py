"""What a task is written with. Nothing here knows a particular one."""
