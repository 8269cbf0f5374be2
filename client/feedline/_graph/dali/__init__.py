"""What Feedline knows of DALI: its operators' names, and its serialized pipelines. DALI is never imported."""
