kvrelay_test(engine
             SOURCES engine_test.cc fairness_test.cc penalty_test.cc kv_memory_manager_test.cc
                     scheduler_test.cc speculation_test.cc
             DEPS kvrelay_cpu kvrelay_engine)
# It replaces operator new, as the sanitizers do.
if(NOT KVRELAY_SANITIZE)
  kvrelay_test(allocation SOURCES allocation_test.cc DEPS kvrelay_cpu kvrelay_engine)
endif()
