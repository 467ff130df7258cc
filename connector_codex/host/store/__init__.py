"""The journal. All SQL is here, and each table has one writer.

requests, uploads, attempts, parked   Requests, Uploads, Attempts, ParkedAnycasts
outcomes, outbox                      Outcomes. A trigger removes the request that it closes
reply_files                           ReplyFiles
threads, health, cancels, loops       Threads, RepairStates, CancelTimes, LoopCounts
turns, spending                       TurnLedger, for the gate
entries, background, sent             TurnHistory, Background, SentMessages
cursors, inbox, peer                  ReadPositions
pulls, pull_items                     Pulls
upkeep                                JournalPruner, which also deletes the others' old rows
"""
