kvrelay_test(engine DEPS kvrelay_cpu kvrelay_engine)
# It replaces operator new, as the sanitizers do.
if(NOT KVRELAY_SANITIZE)
  kvrelay_test(allocation SOURCES allocation/allocation_test.cc DEPS kvrelay_cpu kvrelay_engine)
endif()
