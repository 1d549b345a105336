kvrelay_test(template
  SOURCES chat_template_test.cc parity_test.cc template_test.cc
  DEPS kvrelay_template)
