-- journal.db in format version 1. Users have such files: never edit this one, add the next beside it.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE enforcers (name TEXT, provider TEXT, account TEXT, until REAL, PRIMARY KEY (name, provider, account));
INSERT INTO "enforcers" VALUES('reap','lambda','0a1b2c3d',1796116560.0);
CREATE TABLE launches (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL);
INSERT INTO "launches" VALUES('000000000002',1,'{"id":"000000000002","provider":"lambda","account":"0a1b2c3d","name":"cut","at":"2026-12-01T09:02:00Z","rented":true,"gpu_model":"H100-SXM","gpus":8,"region":"us-east-1","price_per_hour":36.72,"target":null,"key":null,"error":"Lambda failed (HTTP 503)","ended_at":null,"process":{"host":"laptop","pid":4242},"state":"sending","handed_over":false,"task_file":"","lease_seconds":null,"down":false,"secret_names":[]}');
INSERT INTO "launches" VALUES('000000000001',1,'{"id":"000000000001","provider":"lambda","account":"0a1b2c3d","name":"train","at":"2026-12-01T09:01:00Z","rented":true,"gpu_model":"H100-SXM","gpus":8.0,"region":"us-east-1","price_per_hour":36.72,"target":"lambda/node/i-1","key":"i-1","error":null,"ended_at":null,"process":null,"state":"created","handed_over":true,"task_file":"name: train\nrun: python train.py\n","lease_seconds":14400,"down":true,"secret_names":["HF_TOKEN"]}');
INSERT INTO "launches" VALUES('000000000000',0,'{"id":"000000000000","provider":"lambda","account":"0a1b2c3d","name":"old","at":"2026-12-01T09:00:00Z","rented":true,"gpu_model":"H100-SXM","gpus":8.0,"region":"us-east-1","price_per_hour":36.72,"target":"lambda/node/i-0","key":"i-0","error":null,"ended_at":"2026-12-01T10:00:09Z","process":null,"state":"ended","handed_over":false,"task_file":"","lease_seconds":null,"down":false,"secret_names":[]}');
CREATE TABLE leases (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL);
INSERT INTO "leases" VALUES('lambda/node/i-1',1,'{"id":"lambda/node/i-1","provider":"lambda","account":"0a1b2c3d","name":"train","at":"2026-12-01T09:01:00Z","rented":true,"expires_at":"2026-12-01T13:01:00Z","down":true,"launch_id":"000000000001","secret_names":["HF_TOKEN"],"target_created_at":null,"hosts":[],"missing_since":"2026-12-01T12:00:00Z","claimed_by":{"host":"laptop","pid":4243},"claimed_until":"2026-12-01T14:00:00Z"}');
CREATE TABLE snoozes (problem TEXT PRIMARY KEY, until REAL NOT NULL);
INSERT INTO "snoozes" VALUES('idle:lambda/node/i-1',1796202000.0);
CREATE TABLE teardowns (id TEXT PRIMARY KEY, open INTEGER NOT NULL, entry TEXT NOT NULL);
INSERT INTO "teardowns" VALUES('00000000000a',0,'{"id":"00000000000a","provider":"lambda","account":"0a1b2c3d","name":"old","at":"2026-12-01T10:00:00Z","rented":true,"gpu_model":"H100-SXM","gpus":8.0,"region":"us-east-1","price_per_hour":36.72,"target":"lambda/node/i-0","key":"i-0","error":null,"ended_at":"2026-12-01T10:00:09Z","process":null,"state":"done","cause":"lease","target_created_at":null,"hosts":[]}');
INSERT INTO "teardowns" VALUES('00000000000b',1,'{"id":"00000000000b","provider":"lambda","account":"0a1b2c3d","name":"eval","at":"2026-12-01T11:00:00Z","rented":false,"gpu_model":"H100-SXM","gpus":8,"region":"us-east-1","price_per_hour":null,"target":"lambda/job/i-1/eval","key":"i-1/eval","error":"its machine does not answer","ended_at":null,"process":null,"state":"unconfirmed","cause":"user","target_created_at":"2026-12-01T09:00:00Z","hosts":["lambda/node/i-1"]}');
CREATE INDEX open_launches ON launches (open);
CREATE INDEX open_teardowns ON teardowns (open);
COMMIT;
