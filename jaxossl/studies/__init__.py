"""Many runs on identical splits, and the tables that compare them."""
