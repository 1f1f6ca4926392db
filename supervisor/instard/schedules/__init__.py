"""`[schedules.NAME]`: a job for each slot of a cron expression."""
