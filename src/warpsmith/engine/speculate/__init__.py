"""Speculative decoding: cheap guesses at the next tokens, which one pass of the model verifies together.

options.py    what the caller asked for
policy.py     how many drafts each sequence gets in a round, and from which drafter, by the costs in costs.py
rounds.py     a round on the device: draft, verify, accept
lookup.py     the drafter that needs no weights, and runs on the host
drafter.py    the interface of those that have weights: mtp.py and draft_model.py
"""
