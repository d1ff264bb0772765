"""The episode loop, and the actors and samplers that play in it."""
