"""DiLoCo (arXiv 2311.08105) for workers that share nothing but a store. The store holds these files:

run.json                                     the newest round, written last and only by compare-and-swap
lease.json                                   who leads
rounds/N/weights/SHA256.safetensors          θ at the start of round N
rounds/N/deltas/THETA/K/SHA256.safetensors   worker K's delta against that θ
outer/N/SHA256.safetensors                   the outer momentum
workers/K.json                               which run folder is worker K, and its data, seed and optimiser
workers/K/STEP/SHA256.safetensors            worker K's optimiser and position in the data
"""
