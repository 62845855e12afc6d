"""The heads, as plain `nn.Module`s. Nothing here knows Transformers."""
