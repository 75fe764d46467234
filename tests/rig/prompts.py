"""Twenty varied prompts, most with something to copy."""

CODE = "def add(a, b):\n    return a + b\n\n\ndef subtract(a, b):\n    return a - b\n\n\ndef multiply(a, b):"
REPETITIVE = "one two three four five six " * 4 + "one two"

PROMPTS = [
    REPETITIVE,
    CODE,
    "The capital of France is Paris. The capital of Spain is Madrid. The capital of Italy is",
    '[{"name": "Ada", "age": 36, "city": "London"}, {"name": "Bo", "age": 41, "city": "Oslo"}, {"',
    "Once upon a time",
    "Q: What is 2 + 2?\nA: 2 + 2 is 4.\nQ: What is 3 + 5?\nA: 3 + 5 is 8.\nQ: What is",
    "| day | opens | closes |\n| --- | --- | --- |\n| Monday | 9:00 | 17:00 |\n| Tuesday | 9:00 |",
    "你好，世界。你好，朋友。你好，世界。你好，朋友。你好，",
    "😀🎉🚲 😀🎉🚲 😀🎉🚲 😀",
    "SELECT name FROM users WHERE id = 1;\nSELECT name FROM users WHERE id = 2;\n",
    "<ul>\n  <li><a href='/one'>One</a></li>\n  <li><a href='/two'>Two</a></li>\n",
    "Original: The quick brown fox jumps over the lazy dog.\nCopy: The quick",
    "Der Hund läuft im Park. Die Katze läuft im Park. Das Kind",
    "2024-01-01 INFO server started on port 80\n2024-01-02 INFO server started on port 80\n",
    '#include <stdio.h>\n\nint main(void) {\n    printf("a\\n");\n    printf("b\\n");\n',
    "Dear customer, thank you for your order. Dear supplier, thank you for your",
    "x",
    "1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 1, 2,",
    "<|im_start|>user\nRepeat: red green blue, red green blue<|im_end|>\n<|im_start|>assistant\n",
    "steps:\n  - name: build\n    run: make build\n  - name: test\n    run: make test\n  - name:",
]
