"""Attention, indexer and MoE ops. The torch forms here define what is right; they need no vLLM.

All of them compute in fp32, work through a few rows at a time so that memory stays bounded, and make
every tensor on their input's device.
"""
