"""Small models, written as people write them. `harness.oracle` says what each must provide."""
