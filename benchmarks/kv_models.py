"""The cache groups of DeepSeek-V4-Flash, as vLLM lays them out with blocks of 256 tokens."""

# Tokens per block, window, and each tensor's page bytes.
V4_FLASH = [
    (256, None, [37440] * 21 + [8640] * 21 + [1728] * 20),
    (64, 128, [37440] * 22),
    (64, 128, [37440] * 21),
    (4, 8, [32832] * 21 + [8640] * 21),
    (8, 128, [32832] * 20),
]
