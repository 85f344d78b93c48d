-- load.db in format version 1. Users have such files: never edit this one, add the next beside it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE cards (
            node TEXT NOT NULL, card INTEGER NOT NULL,
            recent_step INTEGER NOT NULL, recent_load BLOB NOT NULL, recent_memory BLOB NOT NULL,
            long_step INTEGER NOT NULL, long_load BLOB NOT NULL, long_memory BLOB NOT NULL,
            PRIMARY KEY (node, card));
INSERT INTO "cards" VALUES('lambda/node/i-1',0,59870520,X'5AFF00',X'32FF01',5987052,X'5A00',X'3201');
INSERT INTO "cards" VALUES('lambda/node/i-1',1,59870520,X'5AFF00',X'32FF01',5987052,X'5A00',X'3201');
COMMIT;
