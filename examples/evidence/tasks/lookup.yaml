task: lookup
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/evidence/lookup.jsonl
test_split: test
output_type: generate_until
doc_to_text: "Stock list\n\n{{question}}"
doc_to_target: answer
generation_kwargs:
  until: ["."]
  max_gen_toks: 8
filter_list:
  - name: digits
    filter:
      - function: regex
        regex_pattern: "([0-9]+)"
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
