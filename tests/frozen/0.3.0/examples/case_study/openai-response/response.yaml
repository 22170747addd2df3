builder_type: LLMBuilder
changed_columns: [model_response]
model: openai/gpt-6-luna
prompt: Is the story fiction or non-fiction?
files: "{artifact_name}"
choices: [fiction, nonfiction]
