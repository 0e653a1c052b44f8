"""The jobs of the `megatron` command other than training. Each has `main(argv)`."""
