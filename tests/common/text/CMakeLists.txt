kvrelay_test(text SOURCES streaming_test.cc tokenizer_test.cc DEPS kvrelay_text)

add_subdirectory(template)
