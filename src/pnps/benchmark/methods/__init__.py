"""One function for each method, from a `Trial` to class logits and scores."""
