"""What `group_by` goes by: one number for each sample, found once, at listing. data/order/grouped.py has the order."""
