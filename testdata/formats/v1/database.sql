CREATE SCHEMA one;
CREATE SEQUENCE public.global_states_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
CREATE TABLE one.states (
    id bigint DEFAULT nextval('public.global_states_id_seq'::regclass) NOT NULL,
    name text,
    data text
);
CREATE TABLE one.states_tgstate_history (
    id bigint NOT NULL,
    name text,
    data text,
    lineage text NOT NULL,
    replaced_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    replaced_by text DEFAULT SESSION_USER NOT NULL
);
COMMENT ON TABLE one.states_tgstate_history IS 'tgstate history, format 1';
ALTER TABLE one.states_tgstate_history ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME one.states_tgstate_history_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO one.states VALUES (1, 'default', '{"version":4,"terraform_version":"1.11.5","serial":5,"lineage":"M","outputs":{"o":{"value":[9007199254740993,0.33333333333333333333335,"\u003c\/é",true] ,"type":"x"}},"resources":[{"mode":"managed","type":"terraform_data","name":"a","instances":[{"attributes":{"id":"1"}}]}]}
');
INSERT INTO one.states_tgstate_history OVERRIDING SYSTEM VALUE VALUES (1, 'default', '{"version":4,"terraform_version":"1.11.5","serial":4,"lineage":"M","outputs":{"o":{"value":[9007199254740993,0.33333333333333333333335,"\u003c\/é",true] ,"type":"x"}},"resources":[{"mode":"managed","type":"terraform_data","name":"a","instances":[{"attributes":{"id":"1"}}]}]}
', 'M', '2027-01-02 15:18:02.010961+00', 'postgres');
SELECT pg_catalog.setval('one.states_tgstate_history_id_seq', 1, true);
SELECT pg_catalog.setval('public.global_states_id_seq', 1, true);
ALTER TABLE ONLY one.states
    ADD CONSTRAINT states_name_key UNIQUE (name);
ALTER TABLE ONLY one.states
    ADD CONSTRAINT states_pkey PRIMARY KEY (id);
ALTER TABLE ONLY one.states_tgstate_history
    ADD CONSTRAINT states_tgstate_history_pkey PRIMARY KEY (id);
CREATE UNIQUE INDEX states_by_name ON one.states USING btree (name);
