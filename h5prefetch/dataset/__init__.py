"""Fields to rows: `Dataset`, its fields, their parts and how they line up."""
