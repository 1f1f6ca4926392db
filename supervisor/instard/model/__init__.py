"""What jobs, runs, services and deploys are, and how they change. There is no I/O here, and no clock.

A record takes an event and the time, is changed in place, and gives a list of effects, which are data. The layers
above load the record, commit it, and perform the effects. Start at `lifecycle` for jobs, and at `slots` and `deploys`
for services.
"""
