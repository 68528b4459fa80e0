// Transfers between the stages of a pipeline. A send and a receive between the same two stages pair up in order.
irdl.dialect @stage {
  irdl.operation @send {
    %value = irdl.base "!builtin.tensor"
    %to = irdl.base "#builtin.integer"
    irdl.operands(value: %value)
    irdl.attributes {"to" = %to}
  }
  irdl.operation @receive {
    %result = irdl.base "!builtin.tensor"
    %from = irdl.base "#builtin.integer"
    irdl.results(result: %result)
    irdl.attributes {"from" = %from}
  }
}
