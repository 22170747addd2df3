BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value NOT NULL);
CREATE TABLE tables (id TEXT PRIMARY KEY, deleted INTEGER NOT NULL, record BLOB NOT NULL);
CREATE TABLE names (name TEXT PRIMARY KEY, table_id TEXT NOT NULL);
CREATE TABLE instances (
    sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, table_id TEXT NOT NULL,
    version TEXT NOT NULL, archived INTEGER NOT NULL, record BLOB NOT NULL);
CREATE INDEX instances_by_table ON instances (table_id, archived, sequence);
CREATE INDEX instances_by_version ON instances (table_id, archived, version, sequence);
CREATE TABLE operations (
    id TEXT NOT NULL UNIQUE, unfinished INTEGER NOT NULL, parent TEXT, record BLOB NOT NULL);
CREATE INDEX operations_unfinished ON operations (unfinished);
CREATE INDEX operations_by_parent ON operations (parent);
CREATE TABLE locks (
    operation TEXT NOT NULL, scope TEXT NOT NULL, resource TEXT NOT NULL, exclusive INTEGER NOT NULL,
    PRIMARY KEY (scope, resource, operation, exclusive));
CREATE TABLE segments (
    sequence INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, pool TEXT NOT NULL, table_id TEXT NOT NULL,
    operation TEXT NOT NULL, record BLOB NOT NULL);
CREATE INDEX segments_by_pool ON segments (pool);
CREATE INDEX segments_by_table ON segments (table_id);
CREATE INDEX segments_by_operation ON segments (operation);
CREATE TABLE erasures (
    table_id TEXT NOT NULL, instance_id TEXT NOT NULL, PRIMARY KEY (table_id, instance_id));
COMMIT;
