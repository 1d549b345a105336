kvrelay_test(model DEPS kvrelay_cpu kvrelay_runtime kvrelay_template kvrelay_test_checkpoints
                        kvrelay_test_gguf)
