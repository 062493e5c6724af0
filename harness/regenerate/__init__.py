"""Has a target model answer prompts, as data for its draft."""
