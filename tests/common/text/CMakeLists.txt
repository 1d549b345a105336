kvrelay_test(text SUBFOLDERS template DEPS kvrelay_template kvrelay_text)
