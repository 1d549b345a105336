# It replaces operator new, as the sanitizers do.
if(NOT KVRELAY_SANITIZE)
  kvrelay_test(text_allocation DEPS kvrelay_serving)
endif()
