"""On any host: reports what each user uses, and applies the limits that the policy service asks for."""
